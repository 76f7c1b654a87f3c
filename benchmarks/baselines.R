# Usage: Rscript baselines.R NAME DIRECTORY
# Times the baseline NAME on the datasets in DIRECTORY, for time_r_baseline() in baselines.py.
# Each baseline returns its estimates under jaxem's field names.

baselines <- list(
  Amelia = function(x, init) {
    # Run only Amelia's EM, on standardized and sorted data, without drawing imputations.
    z <- scale(x)
    stacked <- Amelia:::amstack(z, colorder = FALSE)$x
    theta <- Amelia:::emarch(stacked, p2s = 0, tolerance = 1e-2 / nrow(x)^0.5, empri = 0)$thetanew
    scales <- attr(z, "scaled:scale")
    list(mean = theta[-1, 1] * scales + attr(z, "scaled:center"),
         covariance = theta[-1, -1] * outer(scales, scales))
  },
  cov.trob = function(x, init) {
    fit <- MASS::cov.trob(x, nu = 5, maxit = 500, tol = 1e-2 / nrow(x)^0.5)
    list(location = fit$center, scale_matrix = fit$cov)
  },
  factanal = function(x, init) {
    covariance <- cov(x) * (1 - 1 / nrow(x))
    fit <- factanal(covmat = covariance, factors = 2, rotation = "none")
    list(mean = colMeans(x), loadings = unclass(fit$loadings) * sqrt(diag(covariance)),
         uniquenesses = fit$uniquenesses * diag(covariance))
  },
  survreg = function(x, init) {
    fit <- survival::survreg(survival::Surv(x[, 1], 1 - x[, 4]) ~ x[, 2:3], dist = "gaussian")
    list(beta = coef(fit), sigma = fit$scale)
  },
  regmixEM = function(x, init) {
    fit <- mixtools::regmixEM(x[, 1], x[, 2], init$weights, t(init$beta), init$sigma, epsilon = 1e-4)
    list(weights = fit$lambda, beta = t(fit$beta), sigma = fit$sigma)
  },
  flexmix = function(x, init) {
    fit <- flexmix::flexmix(x ~ 1, cluster = 1 + (x[, 1] > mean(init$rate[, 1])),
                            model = flexmix::FLXMCmvpois(), control = list(tolerance = 1e-4 / nrow(x)))
    list(weights = fit@prior, rate = t(flexmix::parameters(fit)))
  },
  theta.ml = function(x, init) {
    list(rate = mean(x), size = MASS::theta.ml(x[, 1], mean(x), limit = 50))
  },
  mclust = function(x, init) {
    volume <- prod(apply(x, 2, function(column) diff(range(column))))
    fit <- mclust::meVVV(x, matrix(c(0.8, 0.2), nrow(x), 2, byrow = TRUE), Vinv = 1 / volume,
                         control = mclust::emControl(tol = 2e-5 / nrow(x)))$parameters
    list(weights = fit$pro, mean_0 = fit$mean, covariance_0 = fit$variance$sigma[, , 1],
         low_1 = apply(x, 2, min), high_1 = apply(x, 2, max))
  },
  mclustBIC = function(x, init) {
    scores <- -mclust::mclustBIC(x, G = 1:6, modelNames = "VVV", verbose = FALSE)[, 1]
    list(bic = ifelse(is.na(scores), 1e300, scores))
  },
  mclustMaxima = function(x, init) {
    suppressMessages(library(mclust))
    x <- x[!is.na(x[, 1]), , drop = FALSE]
    fit_mixture <- function(k) {
      fit <- Mclust(x, G = k, modelNames = if (ncol(x) > 1) "VVV" else "V", verbose = FALSE,
                    control = emControl(tol = 1e-9))
      if (is.null(fit)) -1e300 else fit$loglik
    }
    list(log_likelihood = sapply(init$k, fit_mixture))
  },
  MclustBootstrap = function(x, init) {
    suppressMessages(library(mclust))
    fit <- Mclust(x, G = 2, modelNames = "VVV", verbose = FALSE)
    means <- MclustBootstrap(fit, nboot = 999, verbose = FALSE)$mean
    list(standard_errors = t(apply(means, 2:3, sd))[order(fit$parameters$mean[1, ]), ])
  },
  lme4 = function(x, init) {
    rows <- data.frame(y = x[, 1], x = x[, 2], g = factor(x[, 3]))
    control <- lme4::lmerControl(calc.derivs = FALSE, check.conv.singular = "ignore")
    fit <- lme4::lmer(y ~ x + (x | g), rows, REML = FALSE, control = control)
    list(beta = lme4::fixef(fit), random_covariance = lme4::VarCorr(fit)$g[, ],
         residual_variance = sigma(fit)^2)
  },
  mixsqp = function(x, init) {
    list(weights = mixsqp::mixsqp(x, control = list(verbose = FALSE, tol.svd = 0))$x)
  }
)

arguments <- commandArgs(trailingOnly = TRUE)
baseline <- baselines[[arguments[1]]]
get_path <- function(name) file.path(arguments[2], name)
job <- jsonlite::fromJSON(get_path("job.json"))
values <- array(readBin(get_path("values.bin"), "double", prod(job$shape)), rev(job$shape))
datasets <- lapply(seq_len(job$shape[1]), function(i) t(matrix(values[, , i], job$shape[3])))

durations <- c()
while (length(durations) < 2 && sum(durations) < 5 || sum(durations) < 1) {
  start_time <- Sys.time()
  fits <- lapply(datasets, baseline, job$init)
  durations <- c(durations, as.numeric(Sys.time() - start_time, units = "secs"))
}
flatten_row_major <- function(field) as.vector(if (is.matrix(field)) t(field) else field)
jsonlite::write_json(list(seconds = min(durations), fits = lapply(fits, lapply, flatten_row_major)),
                     get_path("result.json"), digits = NA)
