// Asking the node. Paths are relative, so that a proxy may serve the console under a prefix.

import { fill, h, query } from './dom.js'

/**
 * What a page is drawn from. Its signal ends everything that it has started.
 *
 * @typedef {{main: HTMLElement, params: URLSearchParams, signal: AbortSignal}} Visit
 */

const TIMEOUT_MS = 20_000

/**
 * @param {string} path
 * @param {import('./dom.js').Values} values
 * @param {AbortSignal} [signal]
 * @returns {Promise<any>}
 */
export async function get(path, values, signal) {
  // The page's own address may hold a password, which a request may not.
  const url = new URL(path + query(values), location.origin + location.pathname)
  const limits = [AbortSignal.timeout(TIMEOUT_MS), ...(signal ? [signal] : [])]
  const response = await fetch(url, { signal: AbortSignal.any(limits) }).catch(() => {
    throw new Error('This node does not answer. Any other node serves the same console.')
  })
  const body = await response.json().catch(() => null)
  if (response.ok && body !== null) return body
  throw new Error(body?.message ?? `The answer was ${response.status} ${response.statusText}.`)
}

/** @param {unknown} error */
export function problem(error) {
  const message = error instanceof Error ? error.message : String(error)
  return h('p', { class: 'problem', role: 'alert' }, message)
}

/** @param {number} ms */
const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms))

/**
 * Repeats `refresh` while the page is in view, and less often the longer that it takes. While it
 * fails, `element` says why, and what it still shows is marked as stale.
 *
 * @param {HTMLElement} element
 * @param {AbortSignal} signal
 * @param {() => Promise<'again' | 'done' | void>} refresh Says `again` to go on without a pause.
 */
export async function keepFresh(element, signal, refresh) {
  const notice = h('div', 'notice')
  element.prepend(notice)
  while (!signal.aborted) {
    const began = performance.now()
    let outcome
    try {
      outcome = await refresh()
      fill(notice)
    } catch (error) {
      const now = problem(error)
      if (!signal.aborted && notice.textContent !== now.textContent) fill(notice, now)
    }
    if (outcome === 'done') return
    const took = performance.now() - began
    await sleep(outcome === 'again' ? 250 : Math.min(5000, Math.max(1000, 3 * took)))
    while (document.hidden && !signal.aborted) await sleep(500)
  }
  notice.remove()
}
