"""From votes to ratings: the tally, the Bradley-Terry fit, and the loops that publish them."""
