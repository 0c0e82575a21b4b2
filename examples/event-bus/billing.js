// A worker in the group `billing`: it reads orders and emits an invoice for each.
// Usage: node billing.js NAME BROKERS

import { connect, emit, listen, startProducer } from './bus.js'

const [name, brokers] = process.argv.slice(2)
const kafka = connect(name, brokers)
const producer = await startProducer(kafka)

await listen(kafka, 'billing', ['orders'], async (orders) => {
  const invoices = orders.map((order) => ({
    ...order,
    topic: 'invoices',
    id: order.id.replace('order', 'invoice'),
  }))
  await emit(producer, invoices)
  process.send?.(invoices.map(({ id }) => id))
})
