"""What the tests share. It is not in the wheel."""
