"""brigade.Monitor. C++ takes the statistics; this finds the tensors and tells the user."""
