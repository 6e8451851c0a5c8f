"""A batch's offsets, masks and rotary frequencies."""
