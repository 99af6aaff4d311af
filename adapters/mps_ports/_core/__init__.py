"""What all ports share: patching, the guard, the parity check, fallbacks, files and memory."""
