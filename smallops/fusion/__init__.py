"""`fuse`, which records torch code into one plan, and `kernel`, which compiles a function of scalar loops."""
