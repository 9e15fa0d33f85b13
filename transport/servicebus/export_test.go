package servicebus

import (
	"context"

	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus/admin"
)

// Admin returns an admin client that also reaches an emulator.
func (t *Transport) Admin() *admin.Client { return t.admin(context.Background()) }
