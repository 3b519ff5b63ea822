# @summary An absolute path that needs no quoting in a unit or a shell.
type Fleetpki::Path = Pattern[/\A(\/[\w.+~@,=:-]+)+\z/]
