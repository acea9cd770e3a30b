"""Actors turn a policy and a query into a trajectory."""
