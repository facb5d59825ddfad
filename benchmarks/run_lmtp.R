# One table's answer from lmtp 1.5, for gformula.py.
#
# Rscript benchmarks/run_lmtp.R TABLE.csv ANSWER.json {tmle,sdr} LEARNERS FOLDS INNER_FOLDS THRESHOLD
#
# LEARNERS is a list such as glm,earth,forest. FOLDS cross-fit, and INNER_FOLDS weigh the learners.

suppressPackageStartupMessages({
  library(lmtp)
  library(SuperLearner)
  library(earth)
  library(ranger)
})

# ranger's defaults grow leaves of one row, which suit neither probabilities nor the budget.
SL.forest <- function(...) SL.ranger(..., num.trees = 50, min.node.size = 50, verbose = FALSE)

arguments <- as.list(commandArgs(trailingOnly = TRUE))
names(arguments) <- c("table", "answer", "estimator", "learners", "folds", "inner", "threshold")
learners <- paste0("SL.", strsplit(arguments$learners, ",")[[1]])
inner <- as.integer(arguments$inner)
start <- proc.time()

long <- read.csv(arguments$table)
periods <- sort(unique(long$t0))
columns <- function(name) paste0(name, ".", periods)
long$C <- 1 - long$C # lmtp's indicator is 1 for those who stay.
wide <- reshape(long, direction = "wide", idvar = "id", timevar = "t0", v.names = c("L1", "L2", "L3", "A", "C", "Y"))
wide <- as.data.frame(event_locf(wide, columns("Y")))
wide[columns("C")][is.na(wide[columns("C")])] <- 0

survival <- function(plan) {
  set.seed(1) # The same folds for every plan.
  get(paste0("lmtp_", arguments$estimator))(
    wide,
    trt = columns("A"), outcome = columns("Y"), cens = columns("C"), outcome_type = "survival",
    baseline = c("age", "sex"), time_vary = lapply(periods, function(t) paste0(c("L1", "L2", "L3"), ".", t)),
    shift = function(data, trt) plan(data[[sub("A", "L1", trt)]]), mtp = FALSE,
    k = 0, # This period's covariates and the last treatment: just what the simulator depends on.
    learners_outcome = learners, learners_trt = learners, folds = as.integer(arguments$folds),
    control = lmtp_control(.learners_outcome_folds = inner, .learners_trt_folds = inner)
  )
}
fits <- suppressWarnings(lapply(list(
  always = function(L1) rep(1, length(L1)),
  never = function(L1) rep(0, length(L1)),
  rule = function(L1) as.numeric(L1 > as.numeric(arguments$threshold))
), survival))

# lmtp estimates survival, so the difference in risks is never's less always's.
contrast <- lmtp_contrast(fits$never, ref = fits$always)$estimates
spent <- proc.time() - start
jsonlite::write_json(c(
  lapply(fits, function(fit) 1 - fit$estimate@x),
  difference = contrast$estimate, lower = contrast$conf.low, upper = contrast$conf.high,
  wall = spent[["elapsed"]], cpu = spent[["user.self"]] + spent[["sys.self"]]
), arguments$answer, auto_unbox = TRUE, digits = NA)
