"""`accelerate`: what it puts in place of parts of torch, and how it takes that back."""
