// Package identity verifies the JWTs by which platforms and sign-on services vouch for hosts and people.
package identity
