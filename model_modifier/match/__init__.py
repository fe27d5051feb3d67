"""Finds patterns in a graph's normal form, or says where the best attempt stopped. It knows no model."""
