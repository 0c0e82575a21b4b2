// One teller's view of an account, whose events are a topic of one partition.

import { randomUUID } from 'node:crypto'
import { EventEmitter, once } from 'node:events'

/**
 * @typedef {{type: 'deposited' | 'withdrew' | 'closed', amount: number}} Change
 * @typedef {Change & {id: string}} Event
 */

/**
 * The name of the broker's error, if it was one.
 * @param {unknown} error
 */
export function refusal(error) {
  return /** @type {{type?: string}} */ (error).type
}

export class Account {
  balance = 0
  /** How often another teller got in first. */
  conflicts = 0
  /** @type {Event[]} */
  events = []
  /** The offset after the last event that has been applied. */
  #position = 0
  #progress = new EventEmitter()

  /**
   * @param {import('kafkajs').Kafka} kafka
   * @param {string} topic It must have condition.headers=true.
   */
  constructor(kafka, topic) {
    this.topic = topic
    this.admin = kafka.admin()
    this.consumer = kafka.consumer({ groupId: `teller-${randomUUID()}`, maxWaitTimeInMs: 200 })
    this.producer = kafka.producer({ idempotent: true })
  }

  async open() {
    await Promise.all([this.admin.connect(), this.consumer.connect(), this.producer.connect()])
    await this.consumer.subscribe({ topic: this.topic, fromBeginning: true })
    await this.consumer.run({
      autoCommit: false,
      eachMessage: async ({ message }) => {
        this.#apply(Number(message.offset), JSON.parse(String(message.value)))
      },
    })
    return this
  }

  async disconnect() {
    await Promise.all([this.admin, this.consumer, this.producer].map((it) => it.disconnect()))
  }

  /** @param {number} amount */
  deposit(amount) {
    return this.#execute(() => ({ type: 'deposited', amount }))
  }

  /**
   * @param {number} amount
   * @returns Whether the balance covered it.
   */
  withdraw(amount) {
    return this.#execute(() => (amount <= this.balance ? { type: 'withdrew', amount } : null))
  }

  /** Pays out the rest, and fences every other writer. */
  close() {
    const claim = { 'asof.claim.take': String(Date.now()) }
    return this.#execute(() => ({ type: 'closed', amount: this.balance }), claim)
  }

  /** Waits until every event that was committed before this call has been applied. */
  async catchUp() {
    const [{ high }] = await this.admin.fetchTopicOffsets(this.topic)
    while (this.#position < Number(high)) await once(this.#progress, 'event')
  }

  /**
   * Decides and appends, and decides again for as long as other tellers get in first.
   * @param {() => Change | null} decide
   * @param {Record<string, string>} [more] Further headers.
   */
  async #execute(decide, more) {
    for (;;) {
      await this.catchUp()
      const change = decide()
      if (!change) return false
      const value = JSON.stringify({ id: randomUUID(), ...change })
      const headers = { 'asof.expect.offset': String(this.#position), ...more }
      const messages = [{ partition: 0, value, headers }]
      try {
        await this.producer.send({ topic: this.topic, messages })
        return true
      } catch (error) {
        if (refusal(error) !== 'OFFSET_OUT_OF_RANGE') throw error
        this.conflicts++
      }
    }
  }

  /**
   * @param {number} offset
   * @param {Event} event
   */
  #apply(offset, event) {
    // A consumer that has restarted delivers from the beginning.
    if (offset < this.#position) return
    this.balance += event.type === 'deposited' ? event.amount : -event.amount
    this.events.push(event)
    this.#position = offset + 1
    this.#progress.emit('event')
  }
}
