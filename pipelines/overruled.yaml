# Laid over the other pipelines if the vendor's compiler makes its own plan, and the goal includes `report`.
# Our estimates then stop nothing: `report` judges the vendor's figures, or ours if it has none.
when: overruled
stages:
  plan: {settings: [overruled]}
  fit: {settings: [overruled]}
