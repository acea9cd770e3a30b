"""A long observation with one fact in it, and what the supervisor did."""

FILLER = [
    f"Paragraph {n} tells of weather, harvests and other matters at length." for n in range(90)
]
FACT = "The lighthouse at Orm was built by Ilse Varga in 1871."
ARTICLE = "\n".join([*FILLER[:45], FACT, *FILLER[45:]])


def acts(watched):
    return [[(x.trigger, x.action) for x in step.interventions] for step in watched.steps]
