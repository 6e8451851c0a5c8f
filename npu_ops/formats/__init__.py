"""How quantised values and cached keys are stored."""
