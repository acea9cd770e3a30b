"""The STaRK benchmark's files, as its makers publish them."""
