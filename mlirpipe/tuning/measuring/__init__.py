"""Checks and times candidates, and finds the roofline that bounds them."""
