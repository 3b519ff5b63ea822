// Package ownnames keeps the names that clients dial an authority by, which go into its server
// certificate. They come from the file "names" in its data directory, from --name, and from the machine.
package ownnames
