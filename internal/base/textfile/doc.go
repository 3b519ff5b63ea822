// Package textfile reads small text files that people write by hand, on any
// system and with any editor or shell. It is the one place where bytes become text.
//
// [Read] decodes UTF-16, drops byte order marks and makes each line end in LF. [Lines] then
// gives the entries of a list, and [ReadSecret] the one line of a secret. They take a limit
// on size, and do not hang on a named pipe. A [Cache] spares parsing a file again until it
// changes.
package textfile
