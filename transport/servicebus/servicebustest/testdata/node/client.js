// Runs one scenario with Microsoft's JavaScript SDK and prints what it saw as JSON.
// Usage: CONNECTION_STRING=... node client.js SCENARIO
import { ServiceBusClient } from "@azure/service-bus";

const client = new ServiceBusClient(process.env.CONNECTION_STRING, { retryOptions: { maxRetries: 0 } });

async function receive(receiver, count) {
  const messages = [];
  while (messages.length < count) {
    messages.push(...(await receiver.receiveMessages(count - messages.length)));
  }
  return messages;
}

const scenarios = {
  // Sends three orders to a worker, which gives up on two of them.
  async deadLetters() {
    const order = (id, body) => ({ messageId: id, subject: "OrderPlaced", body, applicationProperties: { tenant: "acme", priority: 7 } });
    const sender = client.createSender("orders");
    await sender.sendMessages(order("paid", { total: 10 }));
    await sender.sendMessages([order("invalid", { total: -1 }), order("unlucky", { total: 13 })]);

    const receiver = client.createReceiver("orders", { subQueueType: "deadLetter" });
    const letters = {};
    for (const m of await receive(receiver, 2)) {
      const { tenant, priority } = m.applicationProperties;
      letters[m.deadLetterReason] = {
        description: m.deadLetterErrorDescription,
        subject: m.subject,
        total: m.body.total,
        tenant,
        priority,
        attempts: Number(m.applicationProperties["settle-attempts"]),
      };
      await receiver.completeMessage(m);
    }
    return letters;
  },

  // Uses each kind of operation once.
  async tour() {
    const seen = [];
    const sender = client.createSender("plain");
    const later = await sender.scheduleMessages({ body: "later" }, new Date(Date.now() + 3_600_000));
    await sender.sendMessages({ body: "now", timeToLive: 600_000 });
    const receiver = client.createReceiver("plain", { maxAutoLockRenewalDurationInMs: 0 });
    seen.push(...(await receiver.peekMessages(5)).map((m) => `peeked ${m.body}, ${m.state}`));
    await sender.cancelScheduledMessages(later);

    // Asking for more than there is makes the SDK drain the link.
    let [m] = await receiver.receiveMessages(5);
    await receiver.renewMessageLock(m);
    await receiver.abandonMessage(m, { note: "again" });
    [m] = await receive(receiver, 1);
    seen.push(`count ${m.deliveryCount}, ${m.applicationProperties.note}, lives ${m.timeToLive}`);
    await receiver.deferMessage(m);
    [m] = await receiver.receiveDeferredMessages(m.sequenceNumber);
    await receiver.deadLetterMessage(m, { deadLetterReason: "Toured", deadLetterErrorDescription: "done" });
    seen.push(await receiver.renewMessageLock(m).catch((e) => e.code));

    await client.createSender("sessions").sendMessages({ body: "ordered", sessionId: "x" });
    const session = await client.acceptNextSession("sessions");
    await session.setSessionState({ step: 1 });
    await session.renewSessionLock();
    [m] = await receive(session, 1);
    await session.completeMessage(m);
    seen.push(`session ${session.sessionId}, ${m.body}, step ${(await session.getSessionState()).step}`);
    return seen;
  },
};

try {
  console.log(JSON.stringify(await scenarios[process.argv[2]]()));
} finally {
  await client.close();
}
