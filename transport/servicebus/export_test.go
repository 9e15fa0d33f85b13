package servicebus

import (
	"context"

	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus/admin"
	"github.com/Azure/go-amqp"

	"github.com/settle/settle/transport"
)

// Admin returns an admin client that also reaches an emulator.
func (t *Transport) Admin() *admin.Client { return t.admin(context.Background()) }

// EncodeRetryCopy returns the properties of a retry copy as they go on the wire.
func EncodeRetryCopy(t *Transport, d *transport.Delivery) ([]byte, error) {
	c := d.Receipt.(*receipt)
	return (&amqp.Message{ApplicationProperties: t.retryCopy(c.entity, c.message, &transport.Copy{}).ApplicationProperties}).MarshalBinary()
}
