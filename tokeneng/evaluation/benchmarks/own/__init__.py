"""Scoring captions against a user's own lists of objects, by what the captions claim."""
