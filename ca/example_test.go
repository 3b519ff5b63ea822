package ca_test

import (
	"fmt"
	"log"
	"os"
	"time"

	"github.com/fleetpki/fleetpki/ca"
)

// An agent's request is vetted, held against a policy and signed.
func Example() {
	now := time.Now()
	key, err := ca.ECP256.Generate()
	if err != nil {
		log.Fatal(err)
	}
	root, err := ca.NewRoot("Example CA", key, now, 10*365*24*time.Hour)
	if err != nil {
		log.Fatal(err)
	}

	text, err := os.ReadFile("testdata/attributes.pem")
	if err != nil {
		log.Fatal(err)
	}
	request, err := ca.ParseRequest("ext01.example.test", text)
	if err != nil {
		log.Fatal(err)
	}
	if err := (ca.Policy{}).Check(request.Subject); err != nil {
		log.Fatal(err)
	}
	cert, err := root.Issue(request.Subject, ca.Node, now, 90*24*time.Hour)
	if err != nil {
		log.Fatal(err)
	}

	fmt.Println(cert.Subject, "from", cert.Issuer)
	fact := ca.SubjectOf(cert).Extensions[1]
	fmt.Println(fact.Name(), "=", fact.Value)
	// Output:
	// CN=ext01.example.test from CN=Example CA
	// pp_role = webserver
}
