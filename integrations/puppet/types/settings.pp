# @summary Keys of a config file, as in fleetpki-serve(1) and fleetpki-frontend(1).
type Fleetpki::Settings = Hash[Pattern[/\A[a-z][a-z-]*\z/], Variant[String, Integer, Boolean, Array[String]]]
