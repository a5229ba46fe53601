"""The arena: battles, votes, the leaderboard, preference data and experiments."""
