"""`patch(libraries=True)`: puts our functions in the place of other libraries'."""
