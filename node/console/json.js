// Lays out and colours JSON by its tokens, since parsing it would round large numbers.

import { h } from './dom.js'
import { visible } from './format.js'

const TOKEN = /"(?:[^"\\]|\\.)*"|\{\s*\}|\[\s*\]|[{}[\],:]|[^\s"{}[\],:]+/g
const MAX_INDENT = 20

/** @param {string} text */
function isJson(text) {
  try {
    return typeof JSON.parse(text) === 'object'
  } catch {
    return false
  }
}

/**
 * The tokens of a JSON object or array, with the white space that spreads it over lines.
 *
 * @param {string} text
 */
function spread(text) {
  let depth = 0
  const newLine = () => '\n' + '  '.repeat(Math.min(depth, MAX_INDENT))
  return [...text.matchAll(TOKEN)].flatMap(([token]) => {
    if (token === '{' || token === '[') depth++
    if (token === '}' || token === ']') depth--
    if (['{', '[', ','].includes(token)) return [token + newLine()]
    if (['}', ']'].includes(token)) return [newLine() + token]
    return [token === ':' ? ': ' : token]
  })
}

/**
 * Any other text is left as it is.
 *
 * @param {string} text
 */
export function indented(text) {
  return isJson(text) ? spread(text).join('') : text
}

/** @param {string} text */
export function coloured(text) {
  if (!isJson(text)) return [visible(text)]
  return spread(text).map((token, i, all) => {
    if (token.startsWith('"'))
      return h('span', all[i + 1] === ': ' ? 'name' : 'string', visible(token))
    return /^[-\w]/.test(token) ? h('span', 'literal', token) : token
  })
}
