// Package crlpoint has the rules for the URL of a CRL distribution point, which the authority
// puts into certificates, and which it and its frontends answer on the port that they share with OCSP.
//
// A certificate names the operator's URL with its issuer's id as a query, so that it leads to the
// right list whichever CA signs later. The path is free, since a frontend does not know the URL.
package crlpoint
