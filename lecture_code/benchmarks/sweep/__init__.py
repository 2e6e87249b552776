"""`lecture-code bench --sweep`: our operations against eager PyTorch, on shapes that nobody tuned them for."""
