"""Tables, plots and notebook displays."""
