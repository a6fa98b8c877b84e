"""Tables: what torch and its frameworks do. Nothing here imports them."""
