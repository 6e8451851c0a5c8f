"""What every op is built from: its declaration, argument checks and outputs."""
