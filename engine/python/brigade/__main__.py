import sys

from brigade._cli import main

sys.exit(main())
