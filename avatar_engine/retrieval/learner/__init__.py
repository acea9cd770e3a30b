"""Learning a program from the contrast of right answers with wrong winners."""
