// Package worker has what each background part of a frontend works with: the [Env]
// that it is given, a [Board] for its findings, and a [Backoff] to pace its retries.
package worker
