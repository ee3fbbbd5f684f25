"""What someone may see who has the rights of some namespaces only."""
