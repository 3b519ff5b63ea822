# @summary HOST:PORT, with an IPv6 address in brackets.
type Fleetpki::Address = Pattern[/\A(\w[\w.-]*|\[[\h:.]+\]):\d{1,5}\z/]
