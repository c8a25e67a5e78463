-- Decodes script arguments.
return cmsgpack.unpack
