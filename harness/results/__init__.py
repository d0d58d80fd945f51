"""Reading what is stored: the folder, its logs and the files around them."""
