package cli

import (
	"errors"

	"github.com/urfave/cli/v2"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/cli/ui"
	"github.com/fleetpki/fleetpki/keystore"
)

type masterJSON struct {
	Frontend    string `json:"frontend"`
	Fingerprint string `json:"fingerprint"`
	Signed      bool   `json:"signed"`
	Since       string `json:"since"`
	// NextFingerprint is that of a key that takes this one's place when the master next stops.
	NextFingerprint string `json:"next_fingerprint,omitempty"`
}

type signingKeyJSON struct {
	PublicKey   string `json:"public_key"`
	Fingerprint string `json:"fingerprint"`
}

func masterCommand() *cli.Command {
	const description = `Each frontend registers the key of the Salt master beside it. The key is signed
if the frontend's token was made with --salt-master, or after "master sign".

Examples:
  fleetpki master list
  fleetpki master signing-key > master_sign.pub
  fleetpki master sign salt1.example.com
  fleetpki master rekey salt1.example.com`
	return &cli.Command{
		Name:        "master",
		Usage:       "show and change the keys of the Salt masters, and the key that signs them",
		Description: description,
		Subcommands: []*cli.Command{
			{Name: "list", Usage: "list the keys of the Salt masters", Description: description, Action: withMasters(printMasters)},
			{Name: "signing-key", Usage: "print master_sign.pub, for minions", Description: description, Action: withMasters(printSigningKey)},
			masterSignCommand(), masterRekeyCommand(), rotateSigningCommand(),
		},
	}
}

func withMasters(show func(*cli.Context, *pb.ListMastersResponse) error) cli.ActionFunc {
	return adminAction(func(c *cli.Context, admin pb.AdminServiceClient) error {
		reply, err := admin.ListMasters(c.Context, &pb.ListMastersRequest{})
		if err != nil {
			return err
		}
		return show(c, reply)
	})
}

func newMasterJSON(m *pb.Master) masterJSON {
	master := masterJSON{Frontend: m.GetFrontend(), Fingerprint: keystore.Fingerprint(m.GetText()), Signed: m.GetSignatureSha1() != "", Since: timeText(m.GetSince())}
	if m.GetNext() != nil {
		master.NextFingerprint = keystore.Fingerprint(m.GetNext().GetText())
	}
	return master
}

var errNoSigningKey = errors.New("there is no master_sign key yet; `fleetpki master sign NAME` or `fleetpki token create --role frontend --salt-master` makes one, and `fleetpki import salt` adopts yours")

func printMasters(c *cli.Context, reply *pb.ListMastersResponse) error {
	return ui.List(c, ui.Map(reply.GetMasters(), newMasterJSON), "No frontend has registered a Salt master. Start one with --salt-config.",
		[]string{"FRONTEND", "SIGNED", "SINCE", "FINGERPRINT"},
		func(m masterJSON) []string {
			return []string{display.Name(m.Frontend), yesNo(m.Signed), m.Since, m.Fingerprint}
		})
}

func printSigningKey(c *cli.Context, reply *pb.ListMastersResponse) error {
	text := reply.GetSigning().GetPublicKey()
	if text == "" {
		return errNoSigningKey
	}
	if reply.GetSigning().GetNextKey() != "" {
		ui.Notef(c, "This key is being replaced. `%s` has the new one.", commandLine(c, "master", "rotate-signing-key", "state"))
	}
	return ui.Resultf(c, signingKeyJSON{text, keystore.Fingerprint(text)}, "%s", text)
}
