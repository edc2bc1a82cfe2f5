"""From failing calls to a diagnosis, a smallest input and a snippet."""
