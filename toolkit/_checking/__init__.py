"""Finding the mistakes that raise nothing, for `check_run` and `check_trainer`.

`examine` opens one sandbox, and calls each function in `checks.CHECKS` with a `Run`. That works out what the checks
ask for, once each:

| Question | File |
|---|---|
| What does the model get from the collator? | `data` |
| How is the user's step run on a copy? | `runner` |
| Which output does the loss read, and what is each position's target? | `observation` |
| Which tokens are trained in all the rows that were read? | `rows` |
| Which inputs does an output depend on? | `influence` |
| What would the optimizer do with the gradients? | `trial` |
"""
