"""Back ends turn IR into something that runs. They do not know each other."""
