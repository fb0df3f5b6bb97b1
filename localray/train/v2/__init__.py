"""Paths of Ray's that programs import from, since its documentation names them."""
