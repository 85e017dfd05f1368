"""`fuse`, which records torch code into one plan: capture -> graph -> passes -> lower -> replay."""
