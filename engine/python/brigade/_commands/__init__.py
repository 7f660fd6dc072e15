"""The sub-commands of `brigade`. brigade._cli says what each module holds."""
