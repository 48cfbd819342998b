"""Index expressions, the two operators, the facts that follow from them, and their meaning."""
