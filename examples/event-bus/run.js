// Runs the bus, kills a worker and a node under it, and checks that nothing was lost.
// Usage: node run.js [ASOF_BINARY]

import assert from 'node:assert/strict'
import { fork } from 'node:child_process'
import { randomUUID } from 'node:crypto'
import { existsSync } from 'node:fs'
import { setTimeout as delay } from 'node:timers/promises'
import { fileURLToPath } from 'node:url'
import { TOPICS, connect, emit, startProducer } from './bus.js'
import { startCluster } from './cluster.js'
import { keepContract } from './contract.js'
import { replay } from './ledger.js'
import { refundWithoutWrapper } from './unwrapped.js'

/** @typedef {import('./bus.js').Event} Event */

const DEADLINE_MS = 200_000
const ORDERS_PER_CALL = 10
const ORDERS_PER_STEP = 100
const CUSTOMERS = 23

/** @param {string} message */
function fail(message) {
  console.error(message)
  process.exit(1)
}

/** @param {() => boolean} condition */
async function until(condition) {
  while (!condition()) await delay(20)
}

setTimeout(() => fail('Gave up: the last step did not finish.'), DEADLINE_MS)
for (const signal of ['SIGINT', 'SIGTERM']) process.on(signal, () => fail('Interrupted.'))

const binary = process.argv[2] ?? fileURLToPath(new URL('../../target/debug/asof', import.meta.url))
if (!existsSync(binary)) fail(`No program at ${binary}: run 'cargo build -p asof'.`)

console.log('Starting three nodes in single-address mode.')
const { nodes, registry } = await startCluster(binary)
const brokers = [...nodes.keys()].join(',')
const shop = connect('shop', brokers)
const admin = shop.admin()
await admin.connect()
await admin.createTopics({ topics: TOPICS.map((topic) => ({ topic, numPartitions: 3 })) })
await admin.disconnect()

console.log('A refunds service bypasses the wrapper, on a topic with audit.required=true.')
const refunds = await refundWithoutWrapper(brokers)
console.log(`Its ${refunds} refunds are in asof.audit anyway, where it cannot write itself.`)

const producer = await startProducer(shop)
console.log('A payouts service adds a field to its schema, then tries to change one.')
await keepContract(shop, producer, registry)
console.log('The breaking change was refused, and so was a record that made it anyway.')

let servingNode = ''
producer.on(producer.events.REQUEST, ({ payload }) => {
  if (payload.apiName === 'Produce') servingNode = payload.broker
})

/** @type {Event[]} The orders that the cluster has acknowledged, each with its payment. */
const orders = []
/** @type {Set<string>} The invoices that workers have reported as acknowledged. */
const invoiced = new Set()

/**
 * What an order leaves in another topic.
 *
 * @param {Event} order
 * @param {string} kind
 */
const caused = (order, kind) => ({
  ...order,
  topic: `${kind}s`,
  id: order.id.replace('order', kind),
})

async function sell() {
  const batch = Array.from({ length: ORDERS_PER_CALL }, (_, i) => {
    const number = orders.length + i
    const customer = `customer-${number % CUSTOMERS}`
    return { topic: 'orders', id: `order-${number}`, customer, cents: number, trace: randomUUID() }
  })
  await emit(producer, [...batch, ...batch.map((order) => caused(order, 'payment'))])
  orders.push(...batch)
}

/** @param {string} name */
function startWorker(name) {
  const child = fork(new URL('billing.js', import.meta.url), [name, brokers])
  const worker = { child, handled: 0 }
  child.on('message', (/** @type {string[]} */ ids) => {
    ids.forEach((id) => invoiced.add(id))
    worker.handled += ids.length
  })
  child.on('exit', () => child.killed || fail(`${name} exited by itself.`))
  process.on('exit', () => child.kill('SIGKILL'))
  return worker
}

/**
 * Sells until each worker has handled more orders, staying a bounded way ahead of them.
 *
 * @param {...{handled: number}} workers
 */
async function trade(...workers) {
  const goals = workers.map(({ handled }) => handled + ORDERS_PER_STEP)
  const done = () => workers.every(({ handled }, i) => handled >= goals[i])
  while (!done()) {
    await sell()
    await until(() => done() || orders.length - invoiced.size < ORDERS_PER_STEP)
  }
}

console.log('The shop sells, and one billing worker writes invoices.')
let first = startWorker('billing-1')
await trade(first)

console.log('A second worker joins the group.')
const second = startWorker('billing-2')
await trade(first, second)

console.log('The first worker is killed, and restarted.')
first.child.kill('SIGKILL')
first = startWorker('billing-1')
await trade(first, second)

console.log(`The node that serves the shop, ${servingNode}, is killed while it sells.`)
const victim = servingNode
const inFlight = sell()
// Once the shop's call is on its way. Whether it commits is up to the race.
await delay(1)
assert(nodes.get(victim)?.kill('SIGKILL'))
await inFlight
await trade(first, second)
assert.notEqual(servingNode, victim)
await until(() => invoiced.size === orders.length)

console.log('A new worker replays every topic to build its books.')
const { books, repeats } = await replay(brokers)
const expected = {
  orders,
  payments: orders.map((order) => caused(order, 'payment')),
  invoices: orders.map((order) => caused(order, 'invoice')),
}

/** @param {Iterable<Event>} events Sorting is stable, so each customer's order is kept. */
const byCustomer = (events) => [...events].sort((a, b) => a.customer.localeCompare(b.customer))
for (const [topic, events] of Object.entries(expected)) {
  assert.deepEqual(byCustomer(books.get(topic)?.values() ?? []), byCustomer(events))
}
const audited = Object.values(expected).flat()
assert.deepEqual(
  books.get('audit'),
  new Map(audited.map((event) => [event.id, { ...event, topic: 'audit' }])),
)

console.log(`${orders.length} orders, each with its payment, invoice and three audit entries.`)
console.log(`${repeats} repeated records were dropped by id. Nothing was lost.`)
process.exit(0)
