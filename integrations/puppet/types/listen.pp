# @summary HOST:PORT, or :PORT for every address.
type Fleetpki::Listen = Variant[Fleetpki::Address, Pattern[/\A:\d{1,5}\z/]]
