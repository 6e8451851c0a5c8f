"""Each op's call, as every back end receives it."""
