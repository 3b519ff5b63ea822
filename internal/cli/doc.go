// Package cli is the fleetpki command line. A command reads its flags, has the work
// done by the authority or by another package, and prints the result. [Main] turns
// its error into a message and an exit status.
//
// Each command, or group of commands, has a file of its name. master.go is a short
// one to copy. To add a command:
//
//  1. Write a function that returns its *cli.Command, and list it in rootCommand.
//     End the Description with "Examples:", which a test demands. Set ArgsUsage
//     if it takes arguments. It gets --dir and --json by itself.
//  2. Make a flag whose value can be wrong with cmdline.Flag, and read it with
//     cmdline.Value. Report other wrong usage with cmdline.Usagef, before any work.
//  3. Reach the authority with asAdmin, or with connectAsAdmin for another service.
//     Wrap a server in runDaemon.
//  4. Declare the result as a struct of its own, named ...JSON. Scripts rely on its
//     keys, so never print a proto message. Print and ask only through package ui,
//     and pass every name through display.Name. Make a command that you suggest
//     with commandLine, so that it works when pasted.
//  5. Test it with a script in testdata; script_test.go has the words that a script
//     may use. Then run `make reference`.
//
// The commands that decide on hosts (sign, accept, reject, revoke and clean) are
// each a verb in decide.go, and share globs, --dry-run and --wait. A verb resolves
// the arguments to exact names (decide_resolve.go), sends them, names what may still
// let a machine in (decide_remains.go), and waits until that is in force (wait.go).
package cli
