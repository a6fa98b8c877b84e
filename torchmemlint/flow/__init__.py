"""The analysis: follows values through a file's code and judges what outlives its step."""
